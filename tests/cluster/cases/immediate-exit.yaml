# Expected: the Job completes with no FailedPostStartHook Event, as without the label.
# The trainer exits at once, and the Service of its subdomain does not exist.
apiVersion: batch/v1
kind: Job
metadata:
  name: brief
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
      subdomain: brief
      containers:
      - name: main
        image: busybox:1
        command: [echo, RESULT finished]
