# The image for jobs that name none, with what `runs-on: ubuntu-*` leads a workflow to expect.
#
#   docker build --tag localhost/fleet-job --build-arg BASE=ubuntu:22.04 - <deploy/job.Dockerfile

ARG BASE=ubuntu:24.04
FROM $BASE

ARG PACKAGES="build-essential ca-certificates curl python3-dev unzip zstd"
ENV DEBIAN_FRONTEND=noninteractive LANG=C.UTF-8 PATH=/root/.local/bin:$PATH
USER root

# A base that has it all needs no network. The lists stay, as many workflows install without an update.
RUN set -- git sudo python3-pip python3-venv $PACKAGES \
    && if ! dpkg --status "$@" >/dev/null 2>&1; then \
        apt-get update && apt-get install --yes --no-install-recommends "$@" && apt-get clean; \
    fi

# As on GitHub's machines, apt asks nothing and pip may install into the system's Python.
RUN ln -sf "$(command -v python3)" /usr/local/bin/python \
    && echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/90assume-yes \
    && printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >>/etc/pip.conf
