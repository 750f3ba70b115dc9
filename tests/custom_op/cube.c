// A TensorFlow custom op, Cube, that computes x * x * x. It uses the C interface, which compiles in no time.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void *TF_NewStatus(void), *TF_NewOpDefinitionBuilder(const char *), *TF_TensorData(void *);
void *TF_NewKernelBuilder(const char *, const char *, void *, void (*)(void *, void *), void *);
void *TF_AllocateOutput(void *, int, int, const int64_t *, int, size_t, void *), *TF_NewShapeHandle(void);
void TF_OpDefinitionBuilderAddInput(void *, const char *), TF_OpDefinitionBuilderAddOutput(void *, const char *);
void TF_OpDefinitionBuilderSetShapeInferenceFunction(void *, void (*)(void *, void *));
void TF_ShapeInferenceContextGetInput(void *, int, void *, void *);
void TF_ShapeInferenceContextSetOutput(void *, int, void *, void *);
void TF_RegisterOpDefinition(void *, void *), TF_RegisterKernelBuilder(const char *, void *, void *);
void TF_GetInput(void *, int, void **, void *), TF_DeleteTensor(void *);
int64_t TF_Dim(void *, int), TF_TensorElementCount(void *);
int TF_NumDims(void *);

enum { FLOAT = 1 };

static void same_shape(void *context, void *status) {
  void *shape = TF_NewShapeHandle();
  TF_ShapeInferenceContextGetInput(context, 0, shape, status);
  TF_ShapeInferenceContextSetOutput(context, 0, shape, status);
}

static void compute(void *kernel, void *context) {
  void *status = TF_NewStatus(), *input;
  TF_GetInput(context, 0, &input, status);
  int64_t dims[8], count = TF_TensorElementCount(input);
  for (int axis = 0; axis < TF_NumDims(input); axis++) dims[axis] = TF_Dim(input, axis);
  void *output = TF_AllocateOutput(context, 0, FLOAT, dims, TF_NumDims(input), count * sizeof(float), status);
  float *x = TF_TensorData(input), *y = TF_TensorData(output);
  for (int64_t i = 0; i < count; i++) y[i] = x[i] * x[i] * x[i];
  TF_DeleteTensor(input);
  TF_DeleteTensor(output);
}

__attribute__((constructor)) static void register_cube(void) {
  void *status = TF_NewStatus(), *op = TF_NewOpDefinitionBuilder("Cube");
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, same_shape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder("Cube", TF_NewKernelBuilder("Cube", "CPU", NULL, compute, NULL), status);
}
