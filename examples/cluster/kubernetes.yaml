# Runs an example as an indexed job, one rank in each pod. Put the examples in an image, then:
#
#     openssl rand -hex 16 | kubectl create secret generic tensorcall --from-file=token=/dev/stdin
#     kubectl apply -f kubernetes.yaml
#
# For a model-parallel example, change PROGRAM to rnn_model_parallel or pipeline_parallel.
apiVersion: v1
kind: Service
metadata:
  name: tensorcall
spec:
  clusterIP: None  # Gives each pod a name of its own.
  publishNotReadyAddresses: true
  selector:
    job-name: tensorcall
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tensorcall
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 0  # A rank cannot rejoin a running group.
  template:
    spec:
      subdomain: tensorcall
      restartPolicy: Never
      containers:
        - name: worker
          image: tensorcall-examples
          # Rank 0's name resolves only once its pod exists.
          command:
            - sh
            - -c
            - until getent hosts "$MASTER_ADDR"; do sleep 1; done; exec "$PROGRAM"
          env:
            - name: PROGRAM
              value: rl_cartpole
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "3"
            - name: MASTER_ADDR
              value: tensorcall-0.tensorcall
            - name: MASTER_PORT
              value: "29500"
            - name: TENSORCALL_TOKEN
              valueFrom:
                secretKeyRef:
                  name: tensorcall
                  key: token
