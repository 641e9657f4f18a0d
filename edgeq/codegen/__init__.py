"""Machine code from Python: the IR, the instruction sets, and compiling once in a child process."""
