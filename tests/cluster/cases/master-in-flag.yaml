# Expected: serve-1 waits for serve-0 and logs "RESULT connected".
# A StatefulSet with no serviceName gives its master by --dist-init-addr, through a Service that selects pod 0.
apiVersion: v1
kind: ConfigMap
metadata:
  name: serve
data:
  server.sh: |
    # Arguments: --dist-init-addr HOST:PORT --nnodes N --node-rank RANK
    [ "$6" != 0 ] || exec httpd -f -p 5000
    nc -w 2 "${2%:*}" "${2#*:}" -e true && echo "RESULT connected" || echo "RESULT started before the leader"
    exec sleep 3600
---
apiVersion: v1
kind: Service
metadata:
  name: serve-leader
spec:
  selector:
    app: serve
    apps.kubernetes.io/pod-index: '0'
  ports:
  - port: 5000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: serve
spec:
  serviceName: ''
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: serve
  template:
    metadata:
      labels:
        app: serve
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      volumes:
      - name: app
        configMap:
          name: serve
      initContainers:
      - name: download
        image: busybox:1
        command:
        - sh
        - -c
        - '[ "$POD_INDEX" != 0 ] || sleep 10'
        env:
        - name: POD_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
      containers:
      - name: main
        image: busybox:1
        command:
        - sh
        - -c
        - sh /app/server.sh --dist-init-addr serve-leader:5000 --nnodes 2 --node-rank $POD_INDEX
        env:
        - name: POD_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
        volumeMounts:
        - name: app
          mountPath: /app
