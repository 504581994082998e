"""The control plane: credentials, the network between nodes, and the API server's door."""

import asyncio
import json
import secrets
import shlex
import signal
import socket
from pathlib import Path

from dev.nscluster.common import (
    API_HOST,
    API_SERVICE_IP,
    SERVICE_CIDR,
    node_ip,
    own_command,
    pod_cidr,
    sh,
    spawn,
    wait_for,
)

_WRITES = ["create", "update", "patch", "delete", "deletecollection"]
_AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "verbs": _WRITES}],
}


def write_credentials(state: Path, port: int) -> None:
    names = f"IP:127.0.0.1,IP:{API_HOST},IP:{API_SERVICE_IP},DNS:kubernetes.default.svc"
    new_cert = "openssl req -x509 -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    sh(
        f"""{new_cert} -subj /CN=nscluster -keyout ca.key -out ca.crt \
              -addext keyUsage=critical,keyCertSign
            {new_cert} -subj /CN=apiserver -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
              -addext subjectAltName={names} -addext basicConstraints=CA:FALSE
            openssl genrsa -out sa.key 2048""",
        cwd=state,
    )
    token = secrets.token_hex(16)
    (state / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    for name, address in (("kubeconfig", f"127.0.0.1:{port}"), ("inside", f"{API_HOST}:6443")):
        cluster = {"server": f"https://{address}", "certificate-authority": f"{state}/ca.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "ns",
            "clusters": [{"name": "ns", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "ns", "context": {"cluster": "ns", "user": "admin"}}],
        }
        (state / name).write_text(json.dumps(config))


def lay_network(nodes: int) -> None:
    sh(f"""mount -t tmpfs run /run
           ip link set lo up
           ip link add hub type bridge
           ip address add {API_HOST}/24 dev hub
           ip link set hub up""")
    indexes = range(1, nodes + 1)
    for i in indexes:
        sh(f"""ip netns add node{i}
               ip link add node{i} type veth peer name eth0 netns node{i}
               ip link set node{i} master hub up
               ip -n node{i} link set lo up
               ip -n node{i} address add {node_ip(i)}/24 dev eth0
               ip -n node{i} link set eth0 up
               ip -n node{i} route add default via {API_HOST}
               ip netns exec node{i} sysctl -q net.ipv4.ip_forward=1
               ip route add {pod_cidr(i)} via {node_ip(i)}""")
        for other in indexes:
            if other != i:
                sh(f"ip -n node{i} route add {pod_cidr(other)} via {node_ip(other)}")
    sh(f"ip route add {SERVICE_CIDR} via {node_ip(1)}" if nodes else "true")


async def forward_api(listener: socket.socket) -> None:
    async def pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        try:
            while chunk := await source.read(1 << 16):
                sink.write(chunk)
                await sink.drain()
        except ConnectionError:
            pass
        finally:
            sink.close()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            api_reader, api_writer = await asyncio.open_connection(API_HOST, 6443)
        except ConnectionError:
            writer.close()
            return
        await asyncio.gather(pump(reader, api_writer), pump(api_reader, writer))

    await (await asyncio.start_server(serve, sock=listener)).serve_forever()


def run_control_plane(state: Path, nodes: int, listener_fd: int) -> None:
    lay_network(nodes)
    (state / "audit.json").write_text(json.dumps(_AUDIT))
    spawn(
        state,
        "etcd",
        "etcd --data-dir=/run/etcd --listen-client-urls=http://127.0.0.1:2379"
        " --advertise-client-urls=http://127.0.0.1:2379",
    )
    spawn(
        state,
        "apiserver",
        f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={API_HOST}
            --tls-cert-file={state}/api.crt --tls-private-key-file={state}/api.key
            --token-auth-file={state}/tokens.csv --authorization-mode=Node,RBAC
            --enable-admission-plugins=OwnerReferencesPermissionEnforcement
            --audit-policy-file={state}/audit.json --audit-log-path={state}/logs/audit.log
            --service-cluster-ip-range={SERVICE_CIDR} --allow-privileged
            --service-account-issuer=https://kubernetes.default.svc
            --service-account-key-file={state}/sa.key
            --service-account-signing-key-file={state}/sa.key
            --kubelet-client-certificate={state}/api.crt --kubelet-client-key={state}/api.key
            --kubelet-preferred-address-types=InternalIP""",
    )
    wait_for("the API server", f"kubectl --kubeconfig={state}/inside get --raw /readyz")
    common = f"--kubeconfig={state}/inside --leader-elect=false --secure-port=0"
    spawn(state, "scheduler", f"kube-scheduler {common}")
    spawn(
        state,
        "controllers",
        f"kube-controller-manager {common} --root-ca-file={state}/ca.crt"
        f" --service-account-private-key-file={state}/sa.key",
    )
    zone = f"kubernetes cluster.local {{\n kubeconfig {state}/inside ns\n }}"
    (state / "Corefile").write_text(f".:53 {{\n bind {API_HOST}\n {zone}\n}}\n")
    spawn(state, "dns", f"coredns -conf {state}/Corefile")
    for i in range(1, nodes + 1):
        spawn(state, f"node{i}", shlex.join(own_command(state, "_enter", f"node{i}")))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    asyncio.run(forward_api(socket.socket(fileno=listener_fd)))
