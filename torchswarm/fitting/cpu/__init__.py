"""The LLVM kernel of local fits."""
