"""What `stagewire doctor` runs, in a process of its own: ENGINE DEVICE PROTOCOL HOST."""

import sys


def main(engine: str, device: str, protocol: str, host: str) -> int:
    try:
        from stagewire.doctor.runner import Target, run_checks
    except (ImportError, RuntimeError) as error:  # the latter from torch-npu with no CANN
        print(f"FAILED  The doctor needs a torch that loads: {error}")
        return 1
    print(f"Engine {engine}, on {device} memory", flush=True)
    failed = False
    for what, fault in run_checks(Target(engine, device, protocol, host)):
        print(f"FAILED  {what}: {fault}" if fault else f"ok      {what}", flush=True)
        failed |= bool(fault)
    print(f"{engine} {'does not work' if failed else 'conforms'} here.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
