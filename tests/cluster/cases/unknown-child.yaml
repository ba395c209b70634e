# Expected: each pod logs two local ranks and the Job completes, as without the label.
# A launcher runs as PID 1 and collects its local ranks with os.wait().
apiVersion: v1
kind: Service
metadata:
  name: reap
spec:
  clusterIP: None
  selector:
    app: reap
---
apiVersion: batch/v1
kind: Job
metadata:
  name: reap
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: reap
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: reap
      containers:
      - name: main
        image: pytorch/pytorch:2
        command:
        - python
        - -u
        - -c
        - |
          import os, time
          print("RESULT processes", [name for name in os.listdir("/proc") if name.isdigit()])
          local_ranks = {}
          for local_rank in range(2):
              pid = os.fork()
              if pid == 0:
                  time.sleep(3)
                  os._exit(0)
              local_ranks[pid] = local_rank
          while local_ranks:
              pid, status = os.wait()
              print("RESULT local rank", local_ranks.pop(pid), "exited with", status)
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - 'true'
