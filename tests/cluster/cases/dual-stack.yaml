# Expected: the worker logs one IPv4 address and "connected", as without the label.
# A worker connects to the first address of the master's name, and the master listens on 0.0.0.0. It needs pods with an IPv4 and
# an IPv6 address, and an IPv4 Service. RESOLV_MULTI=on equals "multi on" in /etc/host.conf.
apiVersion: v1
kind: Service
metadata:
  name: six
spec:
  clusterIP: None
  selector:
    app: six
---
apiVersion: batch/v1
kind: Job
metadata:
  name: six
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: six
        wait-for-master.io/inject: 'true'
    spec:
      terminationGracePeriodSeconds: 1
      restartPolicy: Never
      subdomain: six
      containers:
      - name: main
        image: pytorch/pytorch:2
        command:
        - python
        - -u
        - -c
        - |
          import os, socket, time
          master = "six-0.six"
          if os.environ["JOB_COMPLETION_INDEX"] == "0":
              socket.create_server(("0.0.0.0", 5000)).accept()
          else:
              while True:
                  try:
                      results = socket.getaddrinfo(master, 5000, type=socket.SOCK_STREAM)
                      break
                  except socket.gaierror:
                      time.sleep(1)
              time.sleep(3)
              family, kind, _, _, address = results[0]
              print("RESULT families", [result[0].name for result in results])
              socket.socket(family, kind).connect(address)
              print("RESULT connected")
        env:
        - name: RESOLV_MULTI
          value: 'on'
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - 'true'
