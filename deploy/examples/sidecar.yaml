# A native sidecar keeps the env file current. The trainer starts once the file exists, and the Job still completes.
apiVersion: batch/v1
kind: Job
metadata:
  name: worker
spec:
  activeDeadlineSeconds: 86400
  template:
    spec:
      restartPolicy: Never
      initContainers:
      - name: wait-for-master
        image: registry.example/wait-for-master:0.4.0
        restartPolicy: Always
        args: [master, --watch, --env-file=/run/rendezvous/env]
        startupProbe:
          # The check blocks, so the trainer starts without waiting for the probe's next period.
          exec: {command: [/wait-for-master, --check, --env-file=/run/rendezvous/env, --timeout=50s]}
          timeoutSeconds: 60
          periodSeconds: 1
          failureThreshold: 1000000
        volumeMounts:
        - {name: rendezvous, mountPath: /run/rendezvous}
      containers:
      - name: trainer
        image: busybox:1.37
        command: [cat, /run/rendezvous/env]
        volumeMounts:
        - {name: rendezvous, mountPath: /run/rendezvous, readOnly: true}
      volumes:
      - {name: rendezvous, emptyDir: {}}
