"""A real engine behind a script that waits or plays a GPU, and a stand-in for `nvidia-smi`."""

import os
import shlex

from stoker.engine.programs import embedded_program
from tests.support.engines import RTX_4090, write_program

OLD_DRIVER = (
    "ggml_cuda_init: failed to initialize CUDA: "
    "CUDA driver version is insufficient for CUDA runtime version"
)
ON_THE_CPU = (
    "load_tensors: offloaded 31/31 layers to GPU",
    "load_tensors:   CPU_Mapped model buffer size =   136.40 MiB",
)
ON_THE_GPU = (ON_THE_CPU[0], "load_tensors:        CUDA0 model buffer size =   136.40 MiB")


def engine_with_a_gpu(folder, *lines):
    """It lists a card, and begins each launch with `lines`. The model runs on the CPU."""
    script = f"""#!/bin/sh
case "$*" in
*--list-devices*) echo 'Available devices:'; echo '  {RTX_4090}'; exit ;;
*--host*) printf '%s\\n' {shlex.join(lines)} ;;
esac
for word; do
  shift
  case "$last $word" in *--log-verbosity*|*-ngl*) ;; *) set -- "$@" "$word" ;; esac
  last=$word
done
exec {shlex.join(embedded_program().command)} "$@"
"""
    return write_program(folder / "llama-server", script)


def engine_that_waits_for(gate):
    script = f"""#!/bin/sh
case "$*" in *--alias*) until [ -e {shlex.quote(str(gate))} ]; do sleep 0.05; done ;; esac
exec {shlex.join(embedded_program().command)} "$@"
"""
    return write_program(gate.with_name("llama-server"), script)


def card_report(cuda="12.8", licence="", slowdown="Not Active", clock=2520, degrees=61):
    licensed = f"    vGPU Software Licensed Product\n        License Status : {licence}\n"
    return f"""
==============NVSMI LOG==============

Driver Version                            : 570.86.15
CUDA Version                              : {cuda}

Attached GPUs                             : 1
GPU 00000000:01:00.0
    Product Name                          : NVIDIA GeForce RTX 4090
    GPU UUID                              : GPU-0a1b2c3d-0000-1111-2222-333344445555
{licensed if licence else ""}    Performance State                     : P0
    Clocks Event Reasons
        Idle                              : Not Active
        SW Power Cap                      : Not Active
        HW Slowdown                       : {slowdown}
            HW Thermal Slowdown           : {slowdown}
    Utilization
        Gpu                               : 98 %
    Temperature
        GPU Current Temp                  : {degrees} C
    Clocks
        Graphics                          : {clock} MHz
    Max Clocks
        Graphics                          : 2520 MHz
"""


def with_nvidia_smi(folder, report, status=0):
    """Variables under which `nvidia-smi` prints `report`, and lists one card unless it fails."""
    card = "echo '0, 24564, 24000, 8.9, NVIDIA GeForce RTX 4090'; exit" if not status else ":"
    cuda = "".join(line for line in report.splitlines() if "CUDA Version" in line).split(":")[-1]
    script = f"""#!/bin/sh
case "$1" in
--query-gpu*) {card} ;;
'') echo 'CUDA Version:{cuda}'; exit {status} ;;
esac
printf '%s\\n' {shlex.quote(report)}
exit {status}
"""
    write_program(folder / "bin/nvidia-smi", script)
    return {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
