; The native half of tvmcast.runtime.threads: runs the parallel loops of TVM's kernels on a team.
; It is LLVM IR because TIR has no atomics and users may have no C compiler.
;
; A team is an array of 64-bit words:
;   0 active   1 threads   2 loop body   3 its closure   6, 7 TVMParallelGroupEnv
;   32 + 16t thread t's chunks not yet begun   33 + 16t their end   40 + 16t those not yet finished
; A loop is cut into chunks and each thread gets a run of them. A worker that finishes its own takes
; what its next few neighbours have left, and the leader what anyone has, so a late or absent worker
; only costs its share of the speed. No cache line is written by more than those few.

$header

@team_key = internal global i32 0
@stock_launch = internal global ptr null

declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @sched_yield()
declare i64 @llvm.umin.i64(i64, i64)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
$pause_declaration

define internal ptr @counter_of(ptr %team, i64 %thread) alwaysinline {
  %line = getelementptr [16 x i64], ptr %team, i64 %thread
  %counter = getelementptr i64, ptr %line, i64 32
  ret ptr %counter
}

define internal i64 @argument(ptr %args, i64 %position) alwaysinline {
  %field = getelementptr [2 x i64], ptr %args, i64 %position, i64 1
  %value = load i64, ptr %field
  ret i64 %value
}

; One step of a busy wait. It yields now and then, in case threads outnumber cores.
define internal void @idle(i32 %spins) alwaysinline {
  $pause
  %phase = and i32 %spins, 1023
  %due = icmp eq i32 %phase, 1023
  br i1 %due, label %yield, label %exit
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret void
}

; Runs chunks until none is left, of up to %reach threads from %first on.
define internal void @drain(ptr %team, i64 %first, i64 %reach) {
entry:
  %threads.at = getelementptr i64, ptr %team, i64 1
  %body.at = getelementptr i64, ptr %team, i64 2
  %closure.at = getelementptr i64, ptr %team, i64 3
  %env = getelementptr i64, ptr %team, i64 6
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  %victims = call i64 @llvm.umin.i64(i64 %reach, i64 %threads)
  br label %victim
victim:
  %step = phi i64 [0, %entry], [%step.next, %advance]
  %position = add i64 %first, %step
  %thread = urem i64 %position, %threads
  %counter = call ptr @counter_of(ptr %team, i64 %thread)
  br label %peek
peek:
  %ran = phi i64 [0, %victim], [%ran.next, %work]
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %some = icmp sgt i64 %seen, 0
  br i1 %some, label %claim, label %leave
claim:
  %left = atomicrmw sub ptr %counter, i64 1 acquire
  %claimed = icmp sgt i64 %left, 0
  br i1 %claimed, label %work, label %leave
work:
  ; A claimed chunk keeps its loop open, so these fields are that loop's.
  %end.at = getelementptr i64, ptr %counter, i64 1
  %end = load i64, ptr %end.at
  %chunk = sub i64 %end, %left
  %task = trunc i64 %chunk to i32
  %body = load ptr, ptr %body.at
  %closure = load ptr, ptr %closure.at
  call i32 %body(i32 %task, ptr %env, ptr %closure)
  %ran.next = add i64 %ran, 1
  br label %peek
leave:
  %idled = icmp eq i64 %ran, 0
  br i1 %idled, label %advance, label %report
report:
  %open = getelementptr i64, ptr %counter, i64 8
  atomicrmw sub ptr %open, i64 %ran release
  br label %advance
advance:
  %step.next = add i64 %step, 1
  %more = icmp ult i64 %step.next, %victims
  br i1 %more, label %victim, label %exit
exit:
  ret void
}

; A worker's life during one call of a model.
define internal void @serve(ptr %team, i64 %thread) {
entry:
  %counter = call ptr @counter_of(ptr %team, i64 %thread)
  br label %poll
poll:
  %spins = phi i32 [0, %entry], [0, %work], [%spins.next, %wait]
  %left = load atomic i64, ptr %counter monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %work, label %check
work:
  call void @drain(ptr %team, i64 %thread, i64 4)
  br label %poll
check:
  %active = load atomic i64, ptr %team monotonic, align 8
  %over = icmp eq i64 %active, 0
  br i1 %over, label %exit, label %wait
wait:
  call void @idle(i32 %spins)
  %spins.next = add i32 %spins, 1
  br label %poll
exit:
  ret void
}

; Stands in for TVMBackendParallelLaunch. Threads outside a tvmcast call get TVM's own.
define internal i32 @launch(ptr %body, ptr %closure, i32 %tasks) {
entry:
  %solo.env = alloca {ptr, i32}
  %key = load i32, ptr @team_key
  %team = call ptr @pthread_getspecific(i32 %key)
  %foreign = icmp eq ptr %team, null
  br i1 %foreign, label %stock, label %ours
stock:
  %stock.launch = load ptr, ptr @stock_launch
  %stock.status = call i32 %stock.launch(ptr %body, ptr %closure, i32 %tasks)
  ret i32 %stock.status
ours:
  %threads.at = getelementptr i64, ptr %team, i64 1
  %threads = load i64, ptr %threads.at
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %solo, label %post
solo:
  store {ptr, i32} {ptr null, i32 1}, ptr %solo.env
  %solo.status = call i32 %body(i32 0, ptr %solo.env, ptr %closure)
  ret i32 %solo.status
post:
  %body.at = getelementptr i64, ptr %team, i64 2
  %closure.at = getelementptr i64, ptr %team, i64 3
  %chunks.at = getelementptr i64, ptr %team, i64 7
  store ptr %body, ptr %body.at
  store ptr %closure, ptr %closure.at
  %chunks = load i64, ptr %chunks.at
  br label %deal
deal:
  %above = phi i64 [%threads, %post], [%thread, %deal]
  %thread = sub i64 %above, 1
  %begin.scaled = mul i64 %thread, %chunks
  %begin = udiv i64 %begin.scaled, %threads
  %end.scaled = mul i64 %above, %chunks
  %end = udiv i64 %end.scaled, %threads
  %share = sub i64 %end, %begin
  %counter = call ptr @counter_of(ptr %team, i64 %thread)
  %end.at = getelementptr i64, ptr %counter, i64 1
  store i64 %end, ptr %end.at
  %open.at = getelementptr i64, ptr %counter, i64 8
  store atomic i64 %share, ptr %open.at monotonic, align 8
  store atomic i64 %share, ptr %counter release, align 8
  %dealt = icmp eq i64 %thread, 0
  br i1 %dealt, label %work, label %deal
work:
  call void @drain(ptr %team, i64 0, i64 %threads)
  br label %join
join:
  %spins = phi i32 [0, %work], [%spins.next, %wait], [%spins, %next]
  %awaited = phi i64 [0, %work], [%awaited, %wait], [%following, %next]
  %line = call ptr @counter_of(ptr %team, i64 %awaited)
  %unfinished.at = getelementptr i64, ptr %line, i64 8
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %next, label %wait
next:
  %following = add i64 %awaited, 1
  %last = icmp eq i64 %following, %threads
  br i1 %last, label %exit, label %join
wait:
  call void @idle(i32 %spins)
  %spins.next = add i32 %spins, 1
  br label %join
exit:
  ret i32 0
}

; Calls the model on this thread. %job is {args, result, status}; see "run" for args.
define internal void @lead(ptr %job) {
  %result.at = getelementptr ptr, ptr %job, i64 1
  %status.at = getelementptr ptr, ptr %job, i64 2
  %args = load ptr, ptr %job
  %result = load ptr, ptr %result.at
  %team.word = call i64 @argument(ptr %args, i64 0)
  %team = inttoptr i64 %team.word to ptr
  %function.word = call i64 @argument(ptr %args, i64 3)
  %function = inttoptr i64 %function.word to ptr
  %operand = getelementptr [2 x i64], ptr %args, i64 4
  %key = load i32, ptr @team_key
  call i32 @pthread_setspecific(i32 %key, ptr %team)
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %operand, i32 1, ptr %result)
  call i32 @pthread_setspecific(i32 %key, ptr null)
  store i32 %status, ptr %status.at
  store atomic i64 0, ptr %team monotonic, align 8
  ret void
}

define internal void @openmp_member(ptr %job) {
  %args = load ptr, ptr %job
  %number.word = call i64 @argument(ptr %args, i64 2)
  %number = inttoptr i64 %number.word to ptr
  %member = call i32 %number()
  %first = icmp eq i32 %member, 0
  br i1 %first, label %leader, label %worker
leader:
  call void @lead(ptr %job)
  ret void
worker:
  %team.word = call i64 @argument(ptr %args, i64 0)
  %team = inttoptr i64 %team.word to ptr
  %thread = zext i32 %member to i64
  call void @serve(ptr %team, i64 %thread)
  ret void
}

; run(team, GOMP_parallel or 0, omp_get_thread_num or 0, function, operand)
define i32 @__tvm_ffi_tvmcast_pool_run(ptr %self, ptr %args, i32 %count, ptr %result) {
  %job = alloca [3 x ptr]
  %result.at = getelementptr ptr, ptr %job, i64 1
  %status.at = getelementptr ptr, ptr %job, i64 2
  store ptr %args, ptr %job
  store ptr %result, ptr %result.at
  %parallel.word = call i64 @argument(ptr %args, i64 1)
  %plain = icmp eq i64 %parallel.word, 0
  br i1 %plain, label %direct, label %openmp
direct:
  call void @lead(ptr %job)
  br label %exit
openmp:
  %team.word = call i64 @argument(ptr %args, i64 0)
  %team = inttoptr i64 %team.word to ptr
  %threads.at = getelementptr i64, ptr %team, i64 1
  %threads = load i64, ptr %threads.at
  %members = trunc i64 %threads to i32
  %parallel = inttoptr i64 %parallel.word to ptr
  call void %parallel(ptr @openmp_member, ptr %job, i32 %members, i32 0)
  br label %exit
exit:
  %status = load i32, ptr %status.at
  ret i32 %status
}

; serve(team, thread)
define i32 @__tvm_ffi_tvmcast_pool_serve(ptr %self, ptr %args, i32 %count, ptr %result) {
  %team.word = call i64 @argument(ptr %args, i64 0)
  %team = inttoptr i64 %team.word to ptr
  %thread = call i64 @argument(ptr %args, i64 1)
  call void @serve(ptr %team, i64 %thread)
  ret i32 0
}

; install(TVMBackendParallelLaunch, where to write the address of "launch")
define i32 @__tvm_ffi_tvmcast_pool_install(ptr %self, ptr %args, i32 %count, ptr %result) {
  %stock = call i64 @argument(ptr %args, i64 0)
  store i64 %stock, ptr @stock_launch
  %out.word = call i64 @argument(ptr %args, i64 1)
  %out = inttoptr i64 %out.word to ptr
  store ptr @launch, ptr %out
  call i32 @pthread_key_create(ptr @team_key, ptr null)
  ret i32 0
}
