# The Job has no subdomain and sets NNODES. Its script file computes WORLD_SIZE unless that is set.
# Expected: 8 processes for each pod, with and without the label.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ws
data:
  run.sh: |
    WORLD_SIZE=${WORLD_SIZE:-$((NNODES * GPUS))}
    echo "RESULT torchrun would get --nproc_per_node=$((WORLD_SIZE / NNODES))"; sleep 8
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ws
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        wait-for-master.io/inject: 'true'
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 0
      volumes:
      - name: app
        configMap:
          name: ws
      containers:
      - name: main
        image: busybox:1
        command: [sh, /app/run.sh]
        env:
        - name: NNODES
          value: '2'
        - name: GPUS
          value: '8'
        volumeMounts:
        - name: app
          mountPath: /app
