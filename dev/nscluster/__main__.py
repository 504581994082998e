"""A Kubernetes cluster in Linux namespaces."""

import argparse
import os
import tempfile
from pathlib import Path

from dev.nscluster.control import run_control_plane
from dev.nscluster.lifecycle import down, inside, load, up
from dev.nscluster.node import enter_node, run_node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_state = Path(tempfile.gettempdir(), "nscluster")
    parser.add_argument("--dir", type=Path, default=default_state, help="state folder")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="{up,load,exec,down}")
    verbs.add_parser("up", help="start it").add_argument("--nodes", type=int, default=2)
    verbs.add_parser("load", help="import an image archive on every node").add_argument("archive")
    run = verbs.add_parser("exec", help="run a command in 'control' or 'nodeN'")
    run.add_argument("name")
    run.add_argument("command", nargs=argparse.REMAINDER)
    verbs.add_parser("down", help="stop it and remove its state")
    verbs.add_parser("_enter").add_argument("name")
    verbs.add_parser("_node").add_argument("name")
    control = verbs.add_parser("_control")
    control.add_argument("nodes", type=int)
    control.add_argument("fd", type=int)
    args = parser.parse_args()
    state = args.dir.resolve()

    match args.verb:
        case "up":
            up(state, args.nodes)
            print(f"export KUBECONFIG={state}/kubeconfig")
        case "down":
            down(state)
        case "load":
            load(state, Path(args.archive))
        case "exec":
            os.execvp("nsenter", [*inside(state, args.name).split(), *args.command])
        case "_control":
            run_control_plane(state, args.nodes, args.fd)
        case "_enter":
            enter_node(state, args.name)
        case "_node":
            run_node(state, args.name)


if __name__ == "__main__":
    main()
