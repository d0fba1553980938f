"""Where the command starts, also as `python -m kappa_lens` under `accelerate launch`."""

import os
import sys


def main(arguments: list[str] | None = None) -> int:
    try:
        from kappa_lens import _cli  # in here, because Ctrl-C may come during the imports

        status = _cli.main(arguments)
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
