"""A loop for `profctl compare` that starts quickly, as it has no optimizer."""

import argparse
import os
import socket
import subprocess
import time

import torch  # noqa: F401

from profd import agent

parser = argparse.ArgumentParser()
parser.add_argument("--step", type=float, default=0.01)
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--lock", help="the name of a socket that only one run can hold")
parser.add_argument("--detach", help="a file for its pid, and that of a child in another session")
args = parser.parse_args()
if args.lock:
    (held := socket.socket(socket.AF_UNIX)).bind(f"\0{args.lock}")
if args.detach:
    script = f"trap '' TERM; setsid sleep 200 & echo $! {os.getpid()} >> \"$0\""
    subprocess.run(["sh", "-c", script, args.detach], check=True)
for _ in range(args.steps):
    time.sleep(args.step)
    agent.step()
