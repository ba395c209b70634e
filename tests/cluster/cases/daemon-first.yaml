# The first container is a network daemon, no container has GPUs, and the trainer's command names no launcher.
# Expected: admission warns that it can't identify the trainer. With the default-container annotation, rank 1 fails once,
# both trainers restart, and the Job completes.
apiVersion: v1
kind: Service
metadata:
  name: daemon
spec:
  clusterIP: None
  selector:
    app: daemon
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: daemon
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: daemon
        wait-for-master.io/inject: 'true'
      annotations:
        wait-for-master.io/max-restarts: '2'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: daemon
      volumes:
      - name: state
        emptyDir: {}
      containers:
      - name: network-daemon
        image: sandbox.test/busybox:1
        command:
        - sh
        - -c
        - |
          until [ -e /state/finished ]; do sleep 1; done
        volumeMounts:
        - name: state
          mountPath: /state
      - name: trainer
        image: sandbox.test/busybox:1
        command:
        - sh
        - -c
        - |
          echo "RESULT index $JOB_COMPLETION_INDEX attempt [$RENDEZVOUS_ATTEMPT]"
          sleep 5
          [ "$JOB_COMPLETION_INDEX" = 0 ] || [ -e /state/failed ] || { touch /state/failed; exit 1; }
          sleep 5; touch /state/finished
        volumeMounts:
        - name: state
          mountPath: /state
