# If any rank fails, or its pod is lost, every rank's trainer restarts in its existing pod.
apiVersion: batch/v1
kind: Job
metadata:
  name: resume
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A lost pod counts against backoffLimit, and the Job replaces it.
  backoffLimit: 4
  template:
    metadata:
      labels:
        wait-for-master.io/inject: "true"
      annotations:
        wait-for-master.io/max-restarts: "5"
    spec:
      restartPolicy: Never
      volumes:
        - {name: checkpoints, emptyDir: {}}
      containers:
        - name: trainer
          image: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          command: [python, -u, -c]
          args:
            - |
              import os, time, torch, torch.distributed as dist
              dist.init_process_group("gloo")
              # A new pod has no checkpoint, and gets the state from the other ranks. A real job would use shared storage.
              path = "/checkpoints/step"
              step = torch.load(path) if os.path.exists(path) else torch.tensor(0)
              dist.all_reduce(step, dist.ReduceOp.MAX)
              print(f"attempt {os.environ['RENDEZVOUS_ATTEMPT']} starts at step {step}")
              while step < 100:
                  time.sleep(0.3)
                  dist.barrier()
                  step += 1
                  torch.save(step, path + ".new")
                  os.replace(path + ".new", path)
                  print(f"step {step} is saved")
              dist.destroy_process_group()
