# Two machines with four GPUs each. Pass --machine_rank and --main_process_ip on every machine.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 8
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
