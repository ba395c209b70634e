# Expected: both pods log that dataset-cache is in /etc/hosts and the Job completes, as without the label.
# A native sidecar adds a name to the pod's /etc/hosts for the trainer.
apiVersion: v1
kind: Service
metadata:
  name: side
spec:
  clusterIP: None
  selector:
    app: side
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: side
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: side
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: side
      initContainers:
      - name: hosts-updater
        image: busybox:1
        command:
        - sh
        - -c
        - |
          sleep 6
          while true; do
            grep -q dataset-cache /etc/hosts || echo "$NODE_IP dataset-cache" >> /etc/hosts
            sleep 1
          done
        env:
        - name: NODE_IP
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        restartPolicy: Always
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - |
          for attempt in $(seq 30); do
            grep -q dataset-cache /etc/hosts && { echo "RESULT dataset-cache is in /etc/hosts"; exit 0; }
            sleep 1
          done
          echo "RESULT dataset-cache is missing"; exit 1
        env:
        - name: MASTER_ADDR
          value: side-0.side
