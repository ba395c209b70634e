# Expected: trials 1 and 2 finish, as without the label.
# A sweep of independent trials, with backoffLimitPerIndex. Trial 0 fails.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 10
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels:
        app: sweep
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      initContainers:
      - name: download
        image: busybox:1
        command:
        - sh
        - -c
        - '[ "$JOB_COMPLETION_INDEX" = 0 ] || sleep 8'
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - |
          [ "$JOB_COMPLETION_INDEX" != 0 ] || { echo "RESULT trial 0 has a bad parameter"; exit 1; }
          echo "RESULT trial $JOB_COMPLETION_INDEX has finished"
