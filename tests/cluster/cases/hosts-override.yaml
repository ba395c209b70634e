# Expected: both pods log master=[127.0.0.77] and the Job completes, as without the label.
# A script maps the master's name to an address on a secondary interface in /etc/hosts.
apiVersion: v1
kind: Service
metadata:
  name: nic
spec:
  clusterIP: None
  selector:
    app: nic
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: nic
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: nic
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: nic
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - |
          # 127.0.0.77 stands for the master's address on a secondary interface.
          echo "127.0.0.77 $MASTER_ADDR" >> /etc/hosts
          resolved_ip=$(ping -c 1 "$MASTER_ADDR" | sed -n '1s/.*(\([0-9.]*\)).*/\1/p')
          echo "RESULT master=[$resolved_ip]"
          [ "$resolved_ip" = 127.0.0.77 ]
        env:
        - name: MASTER_ADDR
          value: nic-0.nic
