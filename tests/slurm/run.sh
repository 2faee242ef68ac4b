#!/bin/bash
# Starts a SLURM cluster of two nodes, and runs the scripts of docs/clusters.md on it. It takes a few minutes.
#
#   apt-get install slurmctld slurmd slurm-client munge iproute2
#   PATH=$PWD/.venv/bin:$PATH tests/slurm/run.sh        # as root
#
# The cluster has namespaces of its own, so it sees no network but loopback, and no process outlives this script.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
if [ $$ -ne 1 ]; then
  exec unshare --net --pid --fork --kill-child --mount-proc bash "$0"
fi

folder=$(mktemp -d)
chmod 755 "$folder"
cd "$folder"
echo "The logs are in $folder."
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo takes IPv4 for switched off
printf '127.0.0.1 localhost %s node1 node2\n' "$(hostname)" > hosts
mount --bind hosts /etc/hosts

mkdir state node1 node2
for gpu in 0 1; do
  mknod "gpu$gpu" c 1 3  # SLURM hands out any device as a GPU; this one is /dev/null
done
echo "Name=gpu File=$folder/gpu[0-1]" > gres.conf
cat > slurm.conf <<END
ClusterName=camshaft
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=20
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/%n.log
MailProg=/bin/true
MessageTimeout=60
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
GresTypes=gpu
NodeName=node1 NodeHostname=node1 NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:2
NodeName=node2 NodeHostname=node2 NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
END
export SLURM_CONF=$folder/slurm.conf

mungekey --create --keyfile munge.key
munged --key-file "$folder/munge.key" --socket "$folder/munge.socket" --pid-file "$folder/munge.pid" \
  --log-file "$folder/munge.log" --seed-file "$folder/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2
sinfo --version

PYTHONPATH=$root OMP_NUM_THREADS=1 python -m tests.slurm.check
