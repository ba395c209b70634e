apiVersion: v2
name: wait-for-master
description: Makes the workers of distributed training jobs wait for their master
type: application
version: 0.4.0
appVersion: 0.4.0
# Native sidecars, scheduling gates, and isIP in the CRD's rules.
kubeVersion: ">=1.31.0-0"
