"""A real one-node Slurm that a test starts, from Debian's slurmctld, slurmd and slurm-client.

That Slurm has no authentication, so it runs only where it can be held to loopback.
"""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess
import time

import psutil
import pytest

HOST = socket.gethostname().split(".")[0]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=ALL Default=YES
"""


def wait_for(condition, what):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)


def slurm_says(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_loopback(address):
    return ipaddress.ip_address(address).is_loopback


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch"])) or os.geteuid() != 0:
        pytest.skip("needs root, and Slurm's daemons on the PATH")
    try:  # the daemons listen on the address of the host's name
        held = all(is_loopback(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), None))
    except OSError:
        held = False
    if not held:
        pytest.skip("this host's name is not a loopback address")

    (folder := tmp_path / "slurm").mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=HOST, ports=[free_port(), free_port()], folder=folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with contextlib.ExitStack() as cleanup:
        daemons = []
        for name in ("slurmctld", "slurmd"):
            log = cleanup.enter_context((folder / f"{name}.log").open("w"))
            daemons.append(cleanup.enter_context(psutil.Popen([name, "-D"], stdout=log, stderr=log)))
            cleanup.callback(daemons[-1].terminate)
        wait_for(lambda: slurm_says("sinfo", "-h", "-o", "%t") == "idle", "the node")
        listening = [
            each.laddr.ip for daemon in daemons for each in daemon.net_connections() if each.status == "LISTEN"
        ]
        if not all(map(is_loopback, listening)):
            pytest.skip("the daemons could not be held to loopback")
        yield
        slurm_says("scancel", "--name=hybridrl")
        wait_for(lambda: not slurm_says("squeue", "-h"), "the jobs to end")


def requeue_the_running_job(then):
    """As pre-emption does. `then` lets the job get to where it can save."""
    job = slurm_says("squeue", "-h", "-t", "RUNNING", "-o", "%i").split()[0]
    subprocess.run(["scontrol", "requeue", job], check=True)
    then()
    wait_for(lambda: slurm_says("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "the requeue")
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], check=True)  # not in two minutes
