// Matrix products of 16-bit floats, summed in fp32 as tensor cores do. Most CPUs are far faster that way too.

static bool is_narrow(const Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
}

// Runs any overload of mm, bmm, addmm or baddbmm on host tensors, unless the CPU's own kernel will do.
static bool multiply_in_fp32(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t first = stack.size() - schema.arguments().size();
  std::vector<Tensor> operands;
  std::optional<at::ScalarType> out_dtype;
  at::Scalar beta = 1, alpha = 1;
  Tensor out;
  for (size_t i = first; i < stack.size(); i++) {
    const auto& argument = schema.arguments()[i - first];
    if (argument.alias_info()) out = stack[i].toTensor();
    if (argument.name() == "out_dtype") out_dtype = stack[i].toScalarType();
    else if (argument.name() == "beta") beta = stack[i].toScalar();
    else if (argument.name() == "alpha") alpha = stack[i].toScalar();
    else if (!argument.is_out()) operands.push_back(stack[i].toTensor());
  }
  const Tensor &left = operands.end()[-2], &right = operands.back();
  if (!out_dtype && !is_narrow(left)) return false;

  const auto given = left.scalar_type(), wanted = out_dtype.value_or(given);
  TORCH_CHECK(right.scalar_type() == given, "expected mat1 and mat2 to have the same dtype, but got: ", given,
              " != ", right.scalar_type());
  TORCH_CHECK(wanted == given || (wanted == at::kFloat && is_narrow(left)),
              "out_dtype must be the inputs' dtype, or fp32 for 16-bit inputs");
  TORCH_CHECK(operands[0].scalar_type() == given || operands[0].scalar_type() == wanted,
              "self is ", operands[0].scalar_type(), " in a product of ", given);
  TORCH_CHECK(!out.defined() || out.scalar_type() == wanted, "out is ", out.scalar_type(), ", not ", wanted);

  auto wide = [](const Tensor& each) { return is_narrow(each) ? each.to(at::kFloat) : each; };
  const bool batched = schema.name().find("bmm") != std::string::npos;
  Tensor a = wide(left), b = wide(right), result;
  if (operands.size() == 2) result = batched ? a.bmm(b) : a.mm(b);
  else result = batched ? wide(operands[0]).baddbmm(a, b, beta, alpha) : wide(operands[0]).addmm(a, b, beta, alpha);
  stack.resize(first);
  stack.emplace_back(out.defined() ? out.resize_(result.sizes()).copy_(result) : result.to(wanted));
  return true;
}
