# Index 0 is the driver, the worker only serves, and successPolicy ends the Job. max-restarts is set.
# Expected: the Job completes when the driver exits 0.
apiVersion: v1
kind: Service
metadata:
  name: lead
spec:
  clusterIP: None
  selector:
    app: lead
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: lead
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  successPolicy:
    rules:
    - succeededIndexes: '0'
  template:
    metadata:
      labels:
        app: lead
        wait-for-master.io/inject: 'true'
      annotations:
        wait-for-master.io/max-restarts: '2'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: lead
      containers:
      - name: main
        image: sandbox.test/busybox:1
        command:
        - sh
        - -c
        - |
          if [ "$JOB_COMPLETION_INDEX" = 0 ]; then
            until nc -w 1 lead-1.lead 2222 -e true; do sleep 1; done
            echo "RESULT the driver has finished"
          else
            exec httpd -f -p 2222
          fi
