"""The machine code that walks a schedule, and shares its stages among threads.

The caller runs lane 0 of every stage. A helper thread claims its own lane, and the caller claims
any that is still free once its own is done. So a helper that is asleep, descheduled or lost in a
fork costs speed but never blocks an inference.

A job is a serial number above the index of its first stage, and stages count up from it. Each
lane publishes the last stage that was claimed and the last that is done; neither ever falls.
"""

from collections.abc import Callable

from edgeq.codegen.ir import Function, Index, Var
from edgeq.codegen.isa.base import Isa
from edgeq.runtime.native.executable import CallField, ThreadWords

STAGE_BITS = 20
_STAGE_MASK = (1 << STAGE_BITS) - 1
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # private to the process
_SPINS_PER_YIELD = 1 << 10
_SPINS_BEFORE_SLEEP = 1 << 14  # a few hundred microseconds: enough to bridge a step in NumPy


def driver(isa: Isa, lanes: int) -> dict[str, Function]:
    return {"run": _run(isa, lanes), "nothing": Function("ptr")} | (
        {"serve": _serve(isa, lanes), "stop": _stop(isa)} if lanes > 1 else {}
    )


def _run(isa: Isa, lanes: int) -> Function:
    """Takes a segment: the pool, the table of stages, its first stage, and if any is shared."""
    f = Function("ptr")
    segment = f.parameters[0]
    pool, table, first = segment.load("ptr"), (segment + 8).load("ptr"), (segment + 16).load("i64")
    if lanes == 1:
        _records(table + first * _stage_bytes(1), 0)
        return f
    job = ((pool + ThreadWords.SERIAL).load("i64") + (1 << STAGE_BITS)) & ~_STAGE_MASK | first
    (pool + ThreadWords.SERIAL).store(job)
    for _ in f.when((segment + 24).load("i64").compare("ne", 0)):
        _post(isa, pool, job)

    def work(stage: Var, ticket: Var, width: Var) -> None:
        _records(stage, 0)
        (pool + ThreadWords.DONE).store(ticket, "release")
        for _ in f.when(width.compare("sgt", 1)):
            for lane in f.range(1, width):
                _try_lane(pool, stage, ticket, lane)

    _stages(isa, lanes, pool, table, job, work)
    return f


def _serve(isa: Isa, lanes: int) -> Function:
    """A helper thread's whole life. Takes any segment, and the lane that it prefers."""
    f = Function("ptr", "i64")
    segment, lane = f.parameters
    pool, table = segment.load("ptr"), (segment + 8).load("ptr")

    def work(stage: Var, ticket: Var, width: Var) -> None:
        for _ in f.when(lane.compare("slt", width)):
            _try_lane(pool, stage, ticket, lane)

    state, stopped = [f.index(0), f.index(0)], list[Var]()  # the last job, and spins since
    for _ in f.repeat(state, stopped):
        job = (pool + ThreadWords.JOB).load("i64", ordering="seq_cst")
        for _ in f.when(job.compare("sgt", state[0]), state):
            _stages(isa, lanes, pool, table, job, work)
            state[:] = job, f.index(0)
        state[1] = _spin(isa, pool, state[1])
        for _ in f.when(state[1].compare("sge", _SPINS_BEFORE_SLEEP) & job.compare("sge", 0)):
            _atomic("add", pool + ThreadWords.SLEEPERS, 1)
            _system(pool, isa.futex_call, pool + ThreadWords.JOB, _FUTEX_WAIT, job & 0xFFFFFFFF)
            _atomic("sub", pool + ThreadWords.SLEEPERS, 1)
        stopped.append(job.compare("slt", 0))
    return f


def _stop(isa: Isa) -> Function:
    f = Function("ptr")
    _post(isa, f.parameters[0].load("ptr"), f.index(-1))
    return f


def _post(isa: Isa, pool: Var, job: Var) -> None:
    (pool + ThreadWords.JOB).store(job, "seq_cst")
    for _ in pool.function.when(
        (pool + ThreadWords.SLEEPERS).load("i64", ordering="seq_cst").compare("ne", 0)
    ):
        _system(pool, isa.futex_call, pool + ThreadWords.JOB, _FUTEX_WAKE, 2**31 - 1)


def _stage_bytes(lanes: int) -> int:
    """A stage is its number of lanes, whether it ends its segment, and each lane's first record."""
    return 8 * (2 + lanes)


def _stages(
    isa: Isa, lanes: int, pool: Var, table: Var, job: Var, work: Callable[[Var, Var, Var], None]
) -> None:
    f, state, ended = pool.function, [job], list[Var]()
    for _ in f.repeat(state, ended):
        stage = table + (state[0] & _STAGE_MASK) * _stage_bytes(lanes)
        state[0] = ticket = state[0] + 1
        width = stage.load("i64")
        work(stage, ticket, width)
        for lane in f.range(0, width):
            spins, done = [f.index(0)], list[Var]()
            for _ in f.repeat(spins, done):
                latest = (pool + ThreadWords.DONE + lane * ThreadWords.LANE).load(
                    "i64", ordering="acquire"
                )
                for _ in f.when(latest.compare("slt", ticket), spins):
                    spins[0] = _spin(isa, pool, spins[0])
                done.append(latest.compare("sge", ticket))
        ended.append((stage + 8).load("i64").compare("ne", 0))


def _try_lane(pool: Var, stage: Var, ticket: Var, lane: Index) -> None:
    f, claimed = pool.function, pool + ThreadWords.CLAIMED + lane * ThreadWords.LANE
    for _ in f.when(claimed.load("i64", ordering="monotonic").compare("slt", ticket)):
        for _ in f.when(_atomic("max", claimed, ticket).compare("slt", ticket)):
            _records(stage, lane)
            (pool + ThreadWords.DONE + lane * ThreadWords.LANE).store(ticket, "release")


def _records(stage: Var, lane: Index) -> None:
    f, state, ended = stage.function, [(stage + 16 + lane * 8).load("ptr")], list[Var]()
    for _ in f.repeat(state, ended):
        f.call((state[0] + 8 * CallField.FUNCTION).load("ptr"), "void", 0, state[0])
        state[0] = (state[0] + 8 * CallField.NEXT).load("ptr")
        ended.append(state[0].convert("ptrtoint", "i64").compare("eq", 0))


def _spin(isa: Isa, pool: Var, spins: Var) -> Var:
    """Now and then gives way, in case the thread that it waits for needs this core."""
    isa.pause(pool.function)
    spins += 1
    for _ in pool.function.when((spins & (_SPINS_PER_YIELD - 1)).compare("eq", 0)):
        _system(pool, isa.yield_call)
    return spins


def _atomic(operation: str, pointer: Var, value: Index) -> Var:
    f = pointer.function
    return f.emit(f"atomicrmw {operation} {pointer}, {f.index(value)} seq_cst", "i64")


def _system(pool: Var, *arguments: Index) -> None:
    """libc's syscall(), which the loader leaves in the pool. The last 0 is "no timeout"."""
    f = pool.function
    f.call((pool + ThreadWords.SYSCALL).load("ptr"), "i64", 0, *map(f.index, (*arguments, 0)))
