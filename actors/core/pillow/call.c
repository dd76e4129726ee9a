// Runs one kernel, for actors/deferred/kernels.py.
#include <stdlib.h>

#include "../kernels/kernel.h"

typedef struct {
    Kernel *kernel;
    Image from, to;
    double arguments[];
} Call;

EXPORT bool kernel_call(const Call *call) {
    Buffer work = {0};
    bool is_done = call->kernel(call->from, call->to, call->arguments, &work);
    free(work.memory);
    return is_done;
}
