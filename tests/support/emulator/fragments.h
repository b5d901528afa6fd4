// Where a lane's value `i` lies in the operands of mma.sync. A test compares these with CuTe's.
#pragma once

struct Place {
  int line, depth;
};

constexpr Place in_left(int lane, int i, int in_word) {
  const int word = i / in_word;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * in_word + i % in_word};
}

constexpr Place in_right(int lane, int i, int in_word) {
  return {lane / 4, (lane % 4 + i / in_word * 4) * in_word + i % in_word};
}

// Its depth is the column.
constexpr Place in_sums(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }
