# With the operator, one label is enough: each pod gets its rank, waits for pod 0, and joins the all-reduce.
apiVersion: batch/v1
kind: Job
metadata:
  name: all-reduce
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 0
  template:
    metadata:
      labels:
        wait-for-master.io/inject: "true"
    spec:
      restartPolicy: Never
      containers:
      - name: trainer
        image: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
        command: [python, -c]
        args:
        - |
          import torch, torch.distributed as dist
          dist.init_process_group("gloo")
          total = torch.tensor([dist.get_rank() + 1])
          dist.all_reduce(total)
          print(f"rank {dist.get_rank()} of {dist.get_world_size()}: sum {total.item()}", flush=True)
          dist.destroy_process_group()
