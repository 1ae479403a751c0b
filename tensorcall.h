// All of tensorcall. <tensorcall/rpc/rpc.h> is calls and references alone, and lighter to compile.
#pragma once

#include <torch/optim.h>

#include <tensorcall/agent/batcher.h>
#include <tensorcall/autograd/autograd.h>
#include <tensorcall/launch/launch.h>
#include <tensorcall/monitor/prometheus.h>
#include <tensorcall/monitor/status.h>
#include <tensorcall/monitor/trace.h>
#include <tensorcall/rpc/process_group.h>
#include <tensorcall/rpc/rpc.h>
#include <tensorcall/train/checkpoint/output_file.h>
#include <tensorcall/train/checkpoint/safetensors.h>
#include <tensorcall/train/data_parallel.h>
#include <tensorcall/train/modules/remote_module.h>
#include <tensorcall/train/optim/optimizer.h>
#include <tensorcall/train/optim/step_lock.h>
#include <tensorcall/train/pipeline/pipeline.h>
#include <tensorcall/version.h>
