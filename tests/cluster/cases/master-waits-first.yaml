# Expected: the Job completes, as without the label.
# The init container of index 0 waits for its worker's port, as before mpirun.
apiVersion: v1
kind: Service
metadata:
  name: launch
spec:
  clusterIP: None
  selector:
    app: launch
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: launch
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: launch
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: launch
      initContainers:
      - name: wait-for-workers
        image: busybox:1
        command:
        - sh
        - -c
        - |
          [ "$JOB_COMPLETION_INDEX" != 0 ] || until nc -w 1 launch-1.launch 2222 -e true; do sleep 1; done
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - |
          if [ "$JOB_COMPLETION_INDEX" = 0 ]; then echo "RESULT the launcher has reached its worker"; else nc -l -p 2222 -e true; fi
