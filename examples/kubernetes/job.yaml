# Two workers as an indexed Job, for Kubernetes 1.34 or later. It needs no operator: only the
# image from the Dockerfile beside it, and a ReadWriteMany volume claim named seq2seq-output.
# It has been checked against the API's schema, and not run.
# Make the workers' secret first:
#   openssl rand -hex 32 | kubectl create secret generic seq2seq --from-file=secret=/dev/stdin
apiVersion: batch/v1
kind: Job
metadata:
  name: seq2seq
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 12
  podReplacementPolicy: Failed # a new chief must not start while the old one still writes
  successPolicy:
    rules: # the chief saves the model, and a worker that started again after it would wait alone
      - succeededIndexes: "0"
  podFailurePolicy:
    rules: # being pre-empted is no failure
      - action: Ignore
        onExitCodes: { operator: In, values: [143] }
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget }]
  template:
    spec:
      subdomain: seq2seq
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # for two steps and a backup
      containers:
        - name: worker
          image: keras-replicate-seq2seq:1
          imagePullPolicy: IfNotPresent # so that an image built on the node is found
          args: [--output, /output]
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: TF_CONFIG # an address for each of the completions
              value: >-
                {"cluster": {"worker": ["seq2seq-0.seq2seq:2222", "seq2seq-1.seq2seq:2222"]},
                "task": {"type": "worker", "index": $(INDEX)}}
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
---
# It gives the pods their names.
apiVersion: v1
kind: Service
metadata:
  name: seq2seq
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: seq2seq
---
# What the workers exchange is not encrypted, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seq2seq
spec:
  podSelector:
    matchLabels:
      batch.kubernetes.io/job-name: seq2seq
  ingress:
    - from:
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: seq2seq
