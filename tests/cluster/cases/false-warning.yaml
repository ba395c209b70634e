# Expected: both pods log "sum 3", with no warning.
# Rank 0 alone uses localhost as the c10d endpoint.
apiVersion: v1
kind: Service
metadata:
  name: sky
spec:
  clusterIP: None
  selector:
    app: sky
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sky
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: sky
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: sky
      containers:
      - name: main
        image: pytorch/pytorch:2
        command:
        - sh
        - -c
        - |
          echo "$PROGRAM" > /tmp/train.py
          MASTER_ADDR=$(echo "$NODE_NAMES" | busybox head -n1)
          if [ $JOB_COMPLETION_INDEX -eq 0 ]; then MASTER_ADDR=localhost; fi
          torchrun --nnodes=$NODE_COUNT --nproc_per_node=1 --rdzv_backend=c10d --rdzv_endpoint=$MASTER_ADDR:29500 --rdzv_id task /tmp/train.py
        env:
        - name: PROGRAM
          value: |
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            total = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(total)
            print(f"RESULT rank {dist.get_rank()} of {dist.get_world_size()} sum {int(total)}", flush=True)
            dist.barrier()
        - name: NODE_NAMES
          value: |-
            sky-0.sky
            sky-1.sky
        - name: NODE_COUNT
          value: '2'
