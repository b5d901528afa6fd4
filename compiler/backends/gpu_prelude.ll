; What tvmcast's GPU kernels call. gpu_prelude.cu is the same for CUDA.

; The switches that ROCm's math library reads: all of them for exact results.
@__oclc_daz_opt = weak_odr protected addrspace(4) constant i8 0
@__oclc_finite_only_opt = weak_odr protected addrspace(4) constant i8 0
@__oclc_unsafe_math_opt = weak_odr protected addrspace(4) constant i8 0
@__oclc_correctly_rounded_sqrt32 = weak_odr protected addrspace(4) constant i8 1
@__oclc_ISA_version = weak_odr protected addrspace(4) constant i32 $isa

define linkonce_odr i64 @tvmcast_add(i64 %a, i64 %b) {
  %c = add i64 %a, %b
  ret i64 %c
}

define linkonce_odr i64 @tvmcast_sub(i64 %a, i64 %b) {
  %c = sub i64 %a, %b
  ret i64 %c
}

define linkonce_odr i64 @tvmcast_mul(i64 %a, i64 %b) {
  %c = mul i64 %a, %b
  ret i64 %c
}

; The instruction alone orders no memory.
define linkonce_odr i32 @tvmcast_barrier() convergent {
  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire
  ret i32 0
}

define linkonce_odr float @tvmcast_shuffle(float %value, i32 %lane) convergent {
  %byte = shl i32 %lane, 2
  %bits = bitcast float %value to i32
  %theirs = call i32 @llvm.amdgcn.ds.bpermute(i32 %byte, i32 %bits)
  %result = bitcast i32 %theirs to float
  ret float %result
}

; Adds the products of four signed bytes.
define linkonce_odr i32 @tvmcast_dot4(i32 %a, i32 %b, i32 %sum) alwaysinline {
  %new = call i32 @llvm.amdgcn.$dot4
  ret i32 %new
}

define linkonce_odr float @tvmcast_half_to_float(i16 %bits) {
  %half = bitcast i16 %bits to half
  %value = fpext half %half to float
  ret float %value
}

define linkonce_odr i16 @tvmcast_float_to_half(float %value) {
  %half = fptrunc float %value to half
  %bits = bitcast half %half to i16
  ret i16 %bits
}

; These move 16 bytes: from memory to registers, on to shared memory, and back to registers.
define linkonce_odr i32 @tvmcast_fetch(ptr addrspace(5) %to, i64 %address) alwaysinline {
  %from = inttoptr i64 %address to ptr addrspace(1)
  %words = load <4 x i32>, ptr addrspace(1) %from, align 16
  store <4 x i32> %words, ptr addrspace(5) %to, align 1
  ret i32 0
}

define linkonce_odr i32 @tvmcast_put(ptr addrspace(3) %shared, i32 %offset, ptr addrspace(5) %from) alwaysinline {
  %to = getelementptr inbounds i8, ptr addrspace(3) %shared, i32 %offset
  %words = load <4 x i32>, ptr addrspace(5) %from, align 1
  store <4 x i32> %words, ptr addrspace(3) %to, align 16
  ret i32 0
}

define linkonce_odr i32 @tvmcast_get(ptr addrspace(5) %to, ptr addrspace(3) %shared, i32 %offset) alwaysinline {
  %from = getelementptr inbounds i8, ptr addrspace(3) %shared, i32 %offset
  %words = load <4 x i32>, ptr addrspace(3) %from, align 16
  store <4 x i32> %words, ptr addrspace(5) %to, align 1
  ret i32 0
}

; Two 16-bit values from neighbouring rows, as one word.
define linkonce_odr i32 @tvmcast_get_pair(ptr addrspace(3) %shared, i32 %offset, i32 %pitch) alwaysinline {
  %first = getelementptr inbounds i8, ptr addrspace(3) %shared, i32 %offset
  %second = getelementptr inbounds i8, ptr addrspace(3) %first, i32 %pitch
  %low = load i16, ptr addrspace(3) %first, align 2
  %high = load i16, ptr addrspace(3) %second, align 2
  %one = insertelement <2 x i16> poison, i16 %low, i32 0
  %both = insertelement <2 x i16> %one, i16 %high, i32 1
  %word = bitcast <2 x i16> %both to i32
  ret i32 %word
}

; Every ROCm from 6.0 on loads version 5. LLVM's default needs 6.3.
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
