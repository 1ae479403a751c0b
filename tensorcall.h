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
#include <tensorcall/rpc/seed.h>
#include <tensorcall/train/data_parallel.h>
#include <tensorcall/train/files/output_file.h>
#include <tensorcall/train/files/safetensors.h>
#include <tensorcall/train/optimizer.h>
#include <tensorcall/train/pipeline.h>
#include <tensorcall/train/remote_module.h>
#include <tensorcall/train/script_module.h>
#include <tensorcall/train/step_lock.h>
#include <tensorcall/version.h>
