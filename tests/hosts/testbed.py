"""Test hosts in Linux namespaces, and drivers that run a test's functions in another process."""

import contextlib
import os
import secrets
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def environment(home):
    """A Ray that reports nothing and asks no metadata server, whatever the caller has set."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    ours = ("RAY_", "XLA_", "XDG_", "CUDA_", "TPU_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    env["TPU_LOG_DIR"] = str(home / "tpu_logs")  # Ray replays whatever lies in the default one.
    (home / "tpu_logs").mkdir()
    return env | {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "TPU_SKIP_MDS_QUERY": "1"}


class Driver:
    """A Python process that calls the functions it is sent, so that it can have its own Ray."""

    def __init__(self, env, prefix=()):
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._process = subprocess.Popen(
            [*prefix, sys.executable, __file__, str(their_in), str(their_out)],
            env=env,
            pass_fds=(their_in, their_out),
        )
        os.close(their_in)
        os.close(their_out)
        self._out, self._in = Connection(our_out), Connection(our_in)

    def __call__(self, function, *args, **kwargs):
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        self._out.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        result, error = cloudpickle.loads(self._in.recv_bytes())
        if error is not None:
            raise error
        return result

    def close(self):
        self._out.close()
        self._in.close()
        try:
            self._process.wait(60)
        finally:
            self._process.kill()


def _serve(requests, replies):
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = cloudpickle.loads(requests.recv_bytes())
            try:
                reply = function(*args, **kwargs), None
            except Exception as error:
                traceback.print_exc()
                reply = None, error
            replies.send_bytes(cloudpickle.dumps(reply))


class Namespace:
    """Its own network, processes, mounts and host name.

    It has no name that another run could take. Its first process ends when our end of a pipe
    closes, however we end, and the kernel then kills everything else inside.
    """

    def __init__(self):
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*unshare, "bash", "-c", "ip link set lo up && echo up && cat; :"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.env = dict(os.environ)
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        self.prefix += [f"--pid=/proc/{self.pid}/ns/pid_for_children", f"--wd={os.getcwd()}"]

    def run(self, *command, check=True, env=None):
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert not check or done.returncode == 0, f"{command}:\n{done.stdout}\n{done.stderr}"
        return done

    def close(self):
        self._holder.communicate()


class Host(Namespace):
    """A machine with two addresses. Its name resolves to the second, which no peer can reach."""

    def __init__(self, folder, number, token):
        super().__init__()
        self.address, self.second_address = f"10.213.0.{number}", f"10.214.{number}.1"
        self.bin, self.packages = folder / "bin", folder / "packages"
        self.env = environment(folder)
        self.bin.mkdir()
        self.packages.mkdir()
        self.env["PATH"] = f"{self.bin}:{self.env['PATH']}"
        self.env["PYTHONPATH"] = f"{self.packages}:{self.env.get('PYTHONPATH', '')}".rstrip(":")
        self.env["RAY_AUTH_TOKEN"] = token
        name = f"host{number}"
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{self.second_address} {name}\n")
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run(sys.executable, "-c", f"import socket; socket.sethostname({name!r})")
        self.run("ip", "link", "add", "second", "up", "type", "bridge")
        self.run("ip", "address", "add", f"{self.second_address}/24", "dev", "second")
        self.keep_private("/tmp/ray")

    def keep_private(self, folder):
        """Gives this host a folder of its own at a path that all hosts use."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)

    def start_ray(self, *options, env=None):
        memory = f"--object-store-memory={100 * 2**20}"
        self.run(*RAY, "start", f"--node-ip-address={self.address}", memory, *options, env=env)

    def driver(self):
        return Driver(self.env, self.prefix)

    def listening(self):
        """The address and the process of every listening TCP socket."""
        rows = [line.split(None, 5) for line in self.run("ss", "-Hltnp").stdout.splitlines()]
        return [
            (row[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:"), row[5].split(",fd")[0])
            for row in rows
        ]


@contextlib.contextmanager
def network(folder, count):
    """Hosts joined by veth pairs to a bridge, which has a namespace of its own and no way out."""
    token = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(contextlib.closing(Namespace()))
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        hosts = []
        for number in range(1, count + 1):
            host = Host(folder / f"host{number}", number, token)
            hosts.append(stack.enter_context(contextlib.closing(host)))
            port = f"port{number}"
            pair = f"{port} netns {switch.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", *pair.split()], check=True)
            switch.run("ip", "link", "set", port, "master", "switch", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")
        yield hosts


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), Connection(int(sys.argv[2])))
