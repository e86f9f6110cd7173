"""The output directory: CXI files, the frame log, the frame lists and recovery after a crash."""

__all__ = ["FORMAT"]

FORMAT = 1  # the version of every stored format
