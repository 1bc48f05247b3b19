"""The episode loop of the LLVM backend."""
