"""A Kubernetes API server without nodes or controllers, which is enough to validate a manifest."""

import secrets
from pathlib import Path

from deployment.checks import eventually
from harness.network import HOST, get
from harness.process import Failure, require, run
from harness.workspace import Workspace


class Kubernetes:
    def __init__(self, workspace: Workspace) -> None:
        home = workspace.directory / "kubernetes"
        token = secrets.token_hex()
        tokens = workspace.write("kubernetes/tokens.csv", f"{token},admin,admin,system:masters\n")
        home.chmod(0o700)
        key = workspace.write("kubernetes/accounts.key", run("openssl", "genrsa", "2048"))
        etcd = f"http://{HOST}:{workspace.port()}"
        peer = f"http://{HOST}:{workspace.port()}"
        port = workspace.port()
        self.etcd = workspace.start(
            "etcd",
            f"--data-dir={home}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        eventually(lambda: get(f"{etcd}/health"), self.etcd)
        self.server = workspace.start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--cert-dir={home}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=outbox-cdc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        self.options = [
            f"--kubeconfig={workspace.write('kubernetes/config', '')}",
            f"--cache-dir={home}/cache",
            f"--server=https://{HOST}:{port}",
            f"--certificate-authority={home}/apiserver.crt",
            f"--token={token}",
        ]

    def kubectl(self, *arguments: str | Path) -> None:
        run("kubectl", *self.options, *arguments)

    def wait_until_ready(self) -> None:
        """Waits until the default namespace holds pods to the restricted security standard."""
        label = "pod-security.kubernetes.io/warn=restricted"
        eventually(lambda: self.kubectl("get", "--raw", "/readyz"), self.etcd, self.server)
        eventually(lambda: self.kubectl("label", "namespace/default", label), self.server)
        # Admission learns of the label through a watch, a moment later.
        eventually(self._require_pod_security, self.server)

    def server_dry_run(self, path: Path) -> None:
        self.kubectl("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename", path)

    def stop(self) -> None:
        self.server.kill()
        self.etcd.kill()

    def _require_pod_security(self) -> None:
        try:
            self.kubectl("create", "deployment", "lax", "--image=lax", "--dry-run=server", "--warnings-as-errors")
        except Failure as failure:
            require("PodSecurity" in str(failure), str(failure))
        else:
            raise Failure("the namespace admits a pod without a security context")
