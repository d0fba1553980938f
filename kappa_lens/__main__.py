"""Where the command starts, also as `python -m kappa_lens` under `accelerate launch`."""

import os
import sys


def _give_way_if_busy() -> None:
    """Threads that spin while they wait are faster alone, but collapse beside other work."""
    import psutil

    busy_cores = sum(psutil.cpu_percent(interval=0.1, percpu=True)) / 100
    spare_cores = psutil.cpu_count() - (psutil.cpu_count(logical=False) or 0)
    if busy_cores > spare_cores + 0.5:
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # read when PyTorch is imported


def main(arguments: list[str] | None = None) -> int:
    try:
        if "torch" not in sys.modules:
            _give_way_if_busy()
        from kappa_lens import cli  # in here, because Ctrl-C may come during the imports

        status = cli.main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("Stopped; repeat the command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`; Python would otherwise flush again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


if __name__ == "__main__":
    raise SystemExit(main())
