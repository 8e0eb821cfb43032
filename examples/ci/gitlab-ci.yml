# A training job that explains itself. The job's image must have nanhunt on its PATH.
train:
  script:
    - nanhunt record -- python train.py
  # This runs after a failure too, and does not change the job's result.
  after_script:
    - nanhunt bisect --allow-empty --report junit=nanhunt.xml --report html=nanhunt.html
  artifacts:
    when: always
    expose_as: nanhunt report
    paths:
      - nanhunt.html
    reports:
      junit: nanhunt.xml
