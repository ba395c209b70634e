# Expected: own_ip equals POD_IP in both pods and the Job completes, as without the label.
# A script takes its IP address from the lines of /etc/hosts that have its host name.
apiVersion: v1
kind: Service
metadata:
  name: grep
spec:
  clusterIP: None
  selector:
    app: grep
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: grep
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: grep
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: grep
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - |
          own_ip=$(grep "$HOSTNAME" /etc/hosts | awk '{print $1}')
          echo "own_ip=[$own_ip] expected=[$POD_IP]"
          [ "$own_ip" = "$POD_IP" ] && echo "RESULT own_ip is POD_IP"
        env:
        - name: MASTER_ADDR
          value: grep-0.grep
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
