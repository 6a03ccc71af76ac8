# For clusters that still have Kubeflow's legacy training operator (v1); job.yaml needs none. It
# also needs the image from the Dockerfile beside it, and a volume claim named seq2seq-output.
# It has been checked against the schema, and not run.
# Make the workers' secret first:
#   openssl rand -hex 32 | kubectl create secret generic seq2seq --from-file=secret=/dev/stdin
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: seq2seq
spec:
  runPolicy:
    backoffLimit: 12
  # A worker that has lost a peer exits with 1. Under ExitCode, that would fail the job for good.
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow
              image: keras-replicate-seq2seq:1
              imagePullPolicy: IfNotPresent # so that an image built on the node is found
              args: [--output, /output]
              env:
                - name: REPLICATE_SECRET
                  valueFrom:
                    secretKeyRef: { name: seq2seq, key: secret }
              resources:
                limits:
                  nvidia.com/gpu: 2
              volumeMounts:
                - name: output
                  mountPath: /output
          volumes:
            - name: output
              persistentVolumeClaim:
                claimName: seq2seq-output
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow
              image: keras-replicate-seq2seq:1
              imagePullPolicy: IfNotPresent # so that an image built on the node is found
              env:
                - name: REPLICATE_SECRET
                  valueFrom:
                    secretKeyRef: { name: seq2seq, key: secret }
              resources:
                limits:
                  nvidia.com/gpu: 2
---
# What the workers exchange is not encrypted, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seq2seq
spec:
  podSelector:
    matchLabels:
      training.kubeflow.org/job-name: seq2seq
  ingress:
    - from:
        - podSelector:
            matchLabels:
              training.kubeflow.org/job-name: seq2seq
