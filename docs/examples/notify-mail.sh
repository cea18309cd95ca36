#!/bin/sh
# For --notify: mails you the end of the log when a job has ended. MAILTO names another address.
[ "$GPURUN_EVENT" = end ] || exit 0
tail -n 30 "${GPURUN_LOG:-/dev/null}" |
    mail -s "$GPURUN_NAME ($GPURUN_JOB) ended with status ${GPURUN_STATUS:-unknown}" "${MAILTO:-$(id -un)}"
