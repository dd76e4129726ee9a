# The two roles and the security group that cluster.yaml names. docs/clusters.md shows how to create them.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles and a security group for the head and the workers of an ingest cluster
Parameters:
  Bucket:
    Type: String
    Description: The bucket with the data. Jobs may read all of it.
  OutputPrefix:
    Type: String
    Default: runs
    Description: The only folder in it that jobs may write to
  SshFrom:
    Type: String
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
    Description: The addresses from which you run `ray up`, such as 203.0.113.7/32

Outputs:
  SecurityGroup:
    Value: {Fn::GetAtt: [Firewall, GroupId]}

Resources:
  Firewall:  # in the default VPC
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The nodes of an ingest cluster
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Firewall, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Firewall, GroupId]}
      IpProtocol: "-1"

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}
          - Effect: Allow
            Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/${OutputPrefix}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [{Ref: BucketAccess}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns: [{Ref: BucketAccess}]
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:Describe*", ec2:RunInstances]
                Resource: "*"
              - Effect: Allow
                Action: [ec2:CreateTags]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": ingest}}
              # To start a worker with its role, from the image that AWS names.
              - Effect: Allow
                Action: [iam:PassRole]
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              - Effect: Allow
                Action: [ssm:GetParameters]
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/*"}
              # For an account's first spot instance.
              - Effect: Allow
                Action: [iam:CreateServiceLinkedRole]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: ingest-worker, Roles: [{Ref: WorkerRole}]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: ingest-head, Roles: [{Ref: HeadRole}]}
