# Tests the fabric between 8 nodes. Change the three 8s, the image, and the RDMA resource to your cluster's.
#
#     kubectl create secret generic fabric-test --from-literal=token="$(openssl rand -hex 16)"
#     kubectl apply -f job.yaml
#     kubectl logs -f --tail=-1 -l job-name=fabric-test,batch.kubernetes.io/job-completion-index=0
#
# The Job fails if there is a fault. On RoCE a pod also needs the rails' network interfaces, as for any RDMA program.
apiVersion: v1
kind: Service
metadata:
  name: fabric-test
spec:
  # Headless, which gives rank 0's pod the name fabric-test-0.fabric-test.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: fabric-test
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fabric-test
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  # A pod that fails is a finding. It is not started again, and the others go on.
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 3600
  template:
    spec:
      subdomain: fabric-test
      restartPolicy: Never
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  job-name: fabric-test
      containers:
        - name: pinwise
          # Any image with pinwise, libibverbs1 and ibverbs-providers.
          image: pinwise
          # The long wait is for nodes that must pull the image first.
          command: [pinwise, fabric, test, "--name=$(NODE_NAME)", --wait=5m]
          env:
            # Kubernetes gives the rank, as JOB_COMPLETION_INDEX.
            - name: WORLD_SIZE
              value: "8"
            - name: MASTER_ADDR
              value: fabric-test-0.fabric-test
            - name: MASTER_PORT
              value: "29500"
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: PINWISE_FABRIC_TOKEN
              valueFrom:
                secretKeyRef:
                  name: fabric-test
                  key: token
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              rdma/hca: 1
