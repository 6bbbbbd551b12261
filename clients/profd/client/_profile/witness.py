"""A program that starts with signals blocked. For each byte on stdin, it says which have come."""

import os
import signal

if __name__ == "__main__":
    while os.read(0, 1):
        pending = signal.sigpending()
        for number in pending:
            signal.sigwait([number])
        os.write(1, bytes([0, *pending]))  # never empty
