"""The algebra of sizes and loop indices."""

import pickle

from tvmcast.runtime.core.symbolic import Symbol, at_least


def test_what_is_remembered_of_an_index_does_not_serve_its_namesake():
    short, long = (Symbol("#0", extent).expr for extent in (8, 64))
    assert short // 8 == 0 and long // 8 != 0
    assert at_least(1, short // 4) and not at_least(1, long // 4)
    inner = [Symbol("#1", outer + 1).expr for outer in (short, long)]
    assert inner[0] != inner[1]


def test_an_expression_survives_pickling():
    size = Symbol("n").expr // 3 + Symbol("#0", 5).expr
    assert pickle.loads(pickle.dumps(size)) == size
