import signal
import sys
import time

import xllamacpp

from stoker.engine.embedded import native


def main(arguments: list[str]) -> int:
    # Server() holds the GIL for the whole load, so a handler written in Python would not run.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    params = xllamacpp.CommonParams()
    if library := native.load():
        accepted = native.parse(library, arguments, params)
    else:
        from stoker.engine.embedded import portable

        accepted = portable.parse(arguments, params)
    if not accepted:
        return 1
    if not params.model.path:
        print("error: the embedded engine serves one local file: give --model", file=sys.stderr)
        return 1
    try:
        _server = xllamacpp.Server(params)  # It serves for as long as it is referenced.
    except RuntimeError:
        return 1  # llama.cpp has logged the reason; the exception does not hold it.
    while True:
        time.sleep(86_400)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
