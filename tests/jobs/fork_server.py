"""Imports torch once, and forks a job for each request. tests/support/forking.py is its client."""

import json
import os
import signal
import socket
import sys

import kit


def next_job():
    """Returns only in a new job, with the code of its script."""
    kit.load_optimizers()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(requests, 1 << 20, 4))[0]:
        request, descriptors = received[:2]
        if not os.fork():
            requests.close()
            _fork_and_wait(*descriptors)
            return _become(**json.loads(request))
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _fork_and_wait(report, *streams):
    """The child reports its pid and returns. Its parent stays to report its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(report, b"%d\n" % os.getpid())
    os.close(report)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)


def _become(command, env, cwd):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv, sys.argv = command, command[1:]
    sys.modules["__main__"].__file__ = script = command[1]
    sys.path.insert(0, env["PYTHONPATH"].split(os.pathsep)[0])
    sys.modules.pop("sitecustomize", None)
    import sitecustomize  # noqa: F401  it starts the agent

    os.read(0, 1)  # until `Forked.release`
    with open(script) as source:
        return compile(source.read(), script, "exec")
