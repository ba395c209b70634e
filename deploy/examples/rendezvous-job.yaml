# One master and two workers, with no training operator. Each prints the sum 6.
apiVersion: wait-for-master.io/v1alpha1
kind: RendezvousJob
metadata:
  name: all-reduce
spec:
  roles:
  - name: master
    template: &pod
      spec:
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
  - name: worker
    replicas: 2
    template: *pod
