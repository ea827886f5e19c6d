import asyncio

from stoker.engine.log import read_placement
from stoker.scheduler import supervisor
from stoker.units import MIB


def test_stopping_waits_until_most_of_the_memory_is_back():
    readings = [100, 100, 500, 900, 1100]

    async def stop():
        async with supervisor.gpu_memory_released(1000, lambda: readings.pop(0)):
            pass

    asyncio.run(stop())
    assert readings == [1100]


def test_placement_is_read_from_the_buffers():
    placement = read_placement("""\
load_tensors: offloaded 20/29 layers to GPU
load_tensors:   CPU_Mapped model buffer size =   100.00 MiB
load_tensors:        CUDA0 model buffer size =   300.00 MiB
llama_kv_cache:      CUDA0 KV buffer size =    40.00 MiB
llama_kv_cache:      CUDA0 KV buffer size =     2.00 MiB
sched_reserve:  CUDA_Host compute buffer size =     8.00 MiB
sched_reserve:  CUDA_Host compute buffer size =     8.00 MiB
""")
    assert placement.buffers == {"RAM": 108 * MIB, "CUDA0": 342 * MIB}
    assert (placement.gpu_layers, placement.layers) == (20, 29)


def test_layers_are_not_on_a_gpu_just_because_the_engine_says_so():
    log = "offloaded 31/31 layers to GPU\n CPU_Mapped model buffer size = 136.40 MiB\n"
    assert read_placement(log).gpu_layers == 0
