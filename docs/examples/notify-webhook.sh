#!/bin/sh
# For --notify: posts a line of JSON to WEBHOOK_URL, in the form that Slack and Mattermost take.
# Python quotes the text, since a job's name may have any character in it.
python3 -c 'import json, sys; print(json.dumps({"text": sys.argv[1]}))' \
    "$GPURUN_NAME ($GPURUN_JOB): $GPURUN_EVENT${GPURUN_STATUS:+, status $GPURUN_STATUS}" |
    curl --silent --show-error --fail --max-time 20 -H 'Content-Type: application/json' --data @- "$WEBHOOK_URL"
