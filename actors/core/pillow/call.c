// Runs one kernel, for actors/deferred/kernels.py.
#include <stdlib.h>

#include "call.h"

typedef struct {
    Kernel *kernel;
    Packed from, to;
    double arguments[];
} Call;

EXPORT bool kernel_call(const Call *call) {
    Buffer work = {0};
    bool is_done = call->kernel(unpacked(&call->from), unpacked(&call->to), call->arguments, &work);
    free(work.memory);
    return is_done;
}
